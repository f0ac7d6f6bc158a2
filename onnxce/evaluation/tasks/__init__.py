"""One object for each kind of evaluation. It holds all that differs between them."""
