"""From the cache in DDR to beats on the chip, and from the request stream to DDR."""
