"""Pictures, and the page that holds them. Importing any of these loads matplotlib."""
