"""What happens after each step, one concern a file."""
