"""The parts that backends on the daemon's own machine share."""
