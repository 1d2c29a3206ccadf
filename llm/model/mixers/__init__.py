"""Token mixers: the layers through which tokens see one another."""
