"""What joins the model to Composer: the ComposerModel, and the state that a step's callbacks share."""
