def tile_cycles(lengths, steps, geometry):
    return 10**7
