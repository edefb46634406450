"""What the rank has asked of its peers, and what its threads wait for."""
