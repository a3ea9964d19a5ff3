"""From bytes to data of a policy's shape, with the place of each value and each mistake."""
