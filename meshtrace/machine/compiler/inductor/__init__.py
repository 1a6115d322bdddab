"""The schedule that Inductor gives a graph, found without writing any kernel."""
