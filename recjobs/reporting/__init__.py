"""What users read: the summary, explanations, the HTML report and MLflow."""
