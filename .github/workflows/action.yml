name: action
on: [push, pull_request]
permissions:
  contents: read
jobs:
  pingpong:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: sudo apt-get update && sudo apt-get install --yes ibverbs-utils
      - uses: ./
        with:
          flags: --devices 2 --hide-cards --stats
      - run: |
          ibv_rc_pingpong -c -d soft0 -g 0 &
          until ss --listening --tcp --numeric | grep --quiet :18515; do sleep 0.1; done
          ibv_rc_pingpong -c -d soft1 -g 0 localhost
          wait $!
