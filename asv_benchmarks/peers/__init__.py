"""numbamm beside its peers, in one run. Each table's module has a `report()`."""
