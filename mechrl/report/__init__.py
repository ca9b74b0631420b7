"""The agent report: findings and their evidence in one offline HTML file."""

from mechrl.report.analysis import analyse
from mechrl.report.page import Report

__all__ = ["Report", "analyse"]
