"""What `policy="measured"` needs: a site cut out of its graph, a clock, and a store for the times."""
