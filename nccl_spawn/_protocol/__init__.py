"""What a rank and its supervisor share: messages, settings and the count of steps."""
