"""`repair`: finding the changes that make a model right on its device, and proving them."""
