"""This package runs batch jobs: task discovery, execution, the result journal and reports."""
