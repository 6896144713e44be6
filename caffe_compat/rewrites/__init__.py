"""A trained network as a graph of a few plain operations, and rewrites that make it faster with the same results.

`lifting` makes the graph and `pipeline` lists the rewrites. Only `lifting` imports torch.
"""
