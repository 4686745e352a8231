"""The scene sets of docs/quality.md, made from public recordings. See docs/reproducing.md.

A seed fixes a scene only while the random draws keep their order, so reordering them here
outdates the published figures.
"""
