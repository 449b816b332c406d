"""What the compiler and the launcher do differently for each family of devices."""
