"""This package holds general utilities that do not depend on image processing or networks."""
