"""The local socket's transport."""
