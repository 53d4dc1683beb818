"""The stages of a mixture of experts: its router, and the products with the weights that it chooses."""
