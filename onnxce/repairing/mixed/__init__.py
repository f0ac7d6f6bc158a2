"""`repair --baseline`: the cheapest mix of precisions that keeps a quantised model near its float original."""
