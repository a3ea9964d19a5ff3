"""What Checkvalve adds to CEL. `declared` lists the functions, also those of other packages."""
