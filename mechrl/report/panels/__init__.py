"""The report's analyses. Each yields panels whose words claim no more than their controls allow."""
