// Moves bytes between the ranks of one communicator, through a shared file mapping.
#pragma once
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <set>
#include <string>
#include <vector>

namespace sim {

// Messages are ordered within a lane; lanes do not wait for each other.
enum Lane { COLLECTIVE, P2P, COLLECTIVE_SETUP, P2P_SETUP, LANES };

struct Transfer {
  bool sending;
  int peer;
  char* data;
  size_t size, moved = 0;
  bool posted = false, done = false;
};

class Wire {
 public:
  static constexpr int MAX_RANKS = 8;
  int rank = 0, size = 0;

  bool open(const std::string& id, int my_rank, int ranks) {
    const char* folder = getenv("NCCL_SIM_DIR");
    path = std::string(folder ? folder : "/dev/shm") + "/nccl-sim-" + id;
    rank = my_rank, size = ranks;
    fd = ::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (ranks > MAX_RANKS || fd < 0 || ftruncate(fd, sizeof(Shared))) return false;
    shared = (Shared*)mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    flock lock = byte_of(rank);  // held until this rank leaves or dies
    return shared != MAP_FAILED && fcntl(fd, F_SETLK, &lock) == 0;
  }
  void feed_next() { shared->fed[(rank + 1) % size] = true; }
  bool was_fed() { return shared->fed[rank]; }
  void remove_file() { unlink(path.c_str()); }
  void leave() {
    shared->left[rank] = true;
    flock lock = byte_of(rank);
    lock.l_type = F_UNLCK;
    fcntl(fd, F_SETLK, &lock);
  }
  // Unlike peers_present, this does not count a peer's death as leaving.
  bool all_left() { return std::all_of(shared->left, shared->left + size, [](auto& flag) { return flag.load(); }); }
  void close() { ::close(fd); fd = -1; }

  int peers_present() {
    int count = 0;
    for (int peer = 0; peer < size; peer++) {
      flock lock = byte_of(peer);
      count += peer != rank && fcntl(fd, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
    }
    return count;
  }

  // Completes all the transfers, or waits for ever; false if `give_up` said so first.
  bool run(Lane lane, std::vector<Transfer> transfers, const std::function<bool()>& give_up) {
    for (int idle = 0; !give_up(); idle++) {
      std::set<std::pair<bool, int>> taken;  // one transfer at a time uses a mailbox
      for (Transfer& t : transfers)
        if (!t.done && taken.insert({t.sending, t.peer}).second && step(lane, t)) idle = 0;
      if (taken.empty()) return true;
      if (idle) usleep(idle < 50 ? 20 : 1000);
    }
    return false;
  }

  // Everyone's `bytes`, in rank order. Every collective is built on this.
  bool gather(Lane lane, const void* mine, size_t bytes, std::vector<char>& all, const std::function<bool()>& give_up) {
    all.resize(bytes * size);
    std::vector<Transfer> transfers;
    for (int peer = 0; peer < size; peer++) {
      transfers.push_back({true, peer, (char*)mine, bytes});
      transfers.push_back({false, peer, all.data() + peer * bytes, bytes});
    }
    return run(lane, transfers, give_up);
  }

 private:
  struct Mailbox { std::atomic<bool> full; size_t total; char data[32768]; };
  struct Shared { Mailbox boxes[LANES][MAX_RANKS][MAX_RANKS]; std::atomic<bool> left[MAX_RANKS], fed[MAX_RANKS]; };
  Shared* shared = nullptr;
  std::string path;
  int fd = -1;

  static flock byte_of(int rank) { return {F_WRLCK, SEEK_SET, rank, 1}; }

  // Moves one chunk if it can. A send ends when the peer has taken it; unequal sizes never match.
  bool step(Lane lane, Transfer& t) {
    Mailbox& box = t.sending ? shared->boxes[lane][rank][t.peer] : shared->boxes[lane][t.peer][rank];
    size_t chunk = std::min(t.size - t.moved, sizeof box.data);
    if (t.sending) {
      if (box.full) return false;
      if (t.posted && t.moved == t.size) return t.done = true;
      std::copy_n(t.data + t.moved, chunk, box.data);
      box.total = t.size;
      box.full = t.posted = true;
    } else {
      if (!box.full || box.total != t.size) return false;
      std::copy_n(box.data, chunk, t.data + t.moved);
      box.full = false;
      t.done = t.moved + chunk == t.size;
    }
    t.moved += chunk;
    return true;
  }
};

}  // namespace sim
