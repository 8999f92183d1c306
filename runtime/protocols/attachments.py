"""What the model is shown in place of an attachment that it cannot take.

An agent resends its whole history, so a 400 for one screenshot in a tool's result would end the agent for good.
"""

UNSEEN_IMAGE = "[An image was here. This model cannot see images.]"
UNSEEN_IMAGE_NOTICE = "this model cannot see images, so each was replaced by a line of text that says so"
