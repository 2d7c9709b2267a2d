"""What the frameworks whose models run in a server share."""
