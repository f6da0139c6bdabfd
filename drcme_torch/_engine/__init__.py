"""From a request to its answers. Every call enters through `entry.run`."""
