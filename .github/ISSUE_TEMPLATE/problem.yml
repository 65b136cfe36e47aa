name: A wrong result, an error or a slow model
description: Tell us what you ran, and on which machine.
body:
  - type: textarea
    id: doctor
    attributes:
      label: Your machine
      description: Paste the output of `transformers doctor`. It has versions and GPUs, and no paths or host names.
    validations:
      required: true
  - type: textarea
    id: program
    attributes:
      label: What you ran
      description: The shortest program or command that shows it, with the model's name.
      render: python
    validations:
      required: true
  - type: textarea
    id: result
    attributes:
      label: What happened, and what you expected
      description: Include the whole traceback, if there is one.
    validations:
      required: true
  - type: textarea
    id: placement
    attributes:
      label: If it is slow
      description: >-
        Paste `print(transformers.explain_placement(model))` from after a call of `generate()`. Its first line has
        the model's name or folder.
      render: text
