"""The family `experts`: the routed layers of a mixture for few tokens, and the router before them."""
