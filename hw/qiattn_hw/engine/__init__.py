"""The attention engine: the search and the operator, on a cache in DDR."""
