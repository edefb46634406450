"""What runs in the fork server, and in a rank until it has left the server's code."""
