"""Running Graphviz and writing what it draws."""
