"""From a log-density to a checked result."""
