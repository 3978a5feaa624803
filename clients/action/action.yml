name: Set up shippy
description: Installs the shippy client, and signs in to a box as this job or else as a guest.
inputs:
  server:
    description: The box's URL.
    required: true
  client-url:
    description: Where the client's release archive is.
    required: true
  client-sha256:
    description: The SHA-256 of that archive.
    required: true
  audience:
    description: The audience in the box's rule, if that is not the box's URL.
    default: ""
  fetch:
    description: "`all`, if anything but shippy reads dependencies' files after the build."
    default: needed
runs:
  using: composite
  steps:
    - shell: bash
      env:
        SHIPPY_SERVER: ${{ inputs.server }}
        CLIENT_URL: ${{ inputs.client-url }}
        CLIENT_SHA256: ${{ inputs.client-sha256 }}
        AUDIENCE: ${{ inputs.audience }}
        SHIPPY_FETCH: ${{ inputs.fetch }}
        DEFAULT_BRANCH: ${{ github.event.repository.default_branch }}
      run: bash "$GITHUB_ACTION_PATH/set-up"
