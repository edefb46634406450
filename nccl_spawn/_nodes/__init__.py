"""The rendezvous and the links between nodes. They reach a job only by posting events."""
