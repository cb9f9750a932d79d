"""Finding identical and near-identical documents across a whole corpus, in bounded memory."""
