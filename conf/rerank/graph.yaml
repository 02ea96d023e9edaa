# Attribute-Graph: see docs/attribute-graph.md. For a text it is the reranker of phrases.yaml.
_target_: tern.rerank.graph.reranker.GraphReranker
alpha: 0.4  # the fraction of the graph score that goes to the objects
beta: 0.4  # that which goes to the scene; the edges have the rest
without: []  # ablations: global_node, object_nodes, edges, weights
weight: null  # of the graph beside the model's score; by default 0.6 for a photo and 0.8 for a text
