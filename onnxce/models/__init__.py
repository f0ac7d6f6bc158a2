"""Users' models: what their graphs say, how they are fed, and the `Runner` that scores a batch with them."""
