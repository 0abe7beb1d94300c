name: isoloss
description: Checks that training code gives the same loss and update however the batch is split
inputs:
  command:
    description: Your training command, quoted as in a shell. With it the Action runs `isoloss watch`, and not `isoloss check`.
    default: ""
  arguments:
    description: What follows `isoloss check` or `isoloss watch`, quoted as in a shell. The settings in pyproject.toml apply too.
    default: ""
  python:
    description: The interpreter that has your torch and framework, if not that of [tool.isoloss] or else `python`
    default: ""
  baseline:
    description: An earlier JSON report. A regression since then fails the step.
    default: ""
  out:
    description: The folder for the reports, repro scripts and logs, if not that of [tool.isoloss] or else isoloss-out
    default: ""
outputs:
  report:
    description: The path of the JSON report
    value: ${{ steps.check.outputs.report }}
runs:
  using: composite
  steps:
    - id: tool
      name: Find the cache key
      shell: bash
      env:
        ACTION_PATH: ${{ github.action_path }}
      run: python3 "$ACTION_PATH/packaging/action.py" locate
    - uses: actions/cache/restore@v4
      with:
        path: ${{ steps.tool.outputs.wheels }}
        key: ${{ steps.tool.outputs.key }}
    - id: install
      name: Install isoloss
      shell: bash
      env:
        ACTION_PATH: ${{ github.action_path }}
      run: python3 "$ACTION_PATH/packaging/action.py" install
    # Before the check, since actions/cache saves nothing in a job that fails.
    - if: steps.install.outputs.built == 'true'
      uses: actions/cache/save@v4
      with:
        path: ${{ steps.tool.outputs.wheels }}
        key: ${{ steps.tool.outputs.key }}
    - id: check
      name: Run isoloss
      shell: bash
      env:
        ACTION_PATH: ${{ github.action_path }}
        INPUT_ARGUMENTS: ${{ inputs.arguments }}
        INPUT_COMMAND: ${{ inputs.command }}
        INPUT_PYTHON: ${{ inputs.python }}
        INPUT_BASELINE: ${{ inputs.baseline }}
        INPUT_OUT: ${{ inputs.out }}
      run: python3 "$ACTION_PATH/packaging/action.py" check
