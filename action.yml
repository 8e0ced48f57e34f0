name: Set up anyverbs
description: Gives the job's later steps a software RDMA device, without root or a kernel module
inputs:
  flags:
    description: The flags of `anyverbs env`, as in `--devices 2 --hide-cards --stats`
    default: ""
runs:
  using: composite
  steps:
    - shell: bash
      run: '"$GITHUB_ACTION_PATH/.github/setup-anyverbs"'
      env:
        INPUT_FLAGS: ${{ inputs.flags }}
