"""Who works with whom: interaction maps, sub-teams and shared strategies."""
