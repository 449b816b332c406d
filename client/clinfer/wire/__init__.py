"""How values look on the wire. The client and the server both use this."""
