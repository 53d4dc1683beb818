"""The backward passes of the chains, found on the joint graph."""
