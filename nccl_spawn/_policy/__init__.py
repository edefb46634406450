"""Every decision about a job. Nothing here reads a clock, a file or a socket."""
