"""The advisor that is a language model. Nothing else imports LangChain."""
