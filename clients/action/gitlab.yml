# A job that has `extends: .shippy` gets the client, signed in as that job or else as a guest.
# Set SHIPPY_SERVER, CLIENT_URL and CLIENT_SHA256 among the pipeline's variables. See shippy-ci(7).
.shippy:
  id_tokens:
    SHIPPY_OIDC_TOKEN:
      aud: $SHIPPY_SERVER
  variables:
    SHIPPY_FETCH: needed
    SHIPPY_REPORT: $CI_PROJECT_DIR/shippy-report.json
  artifacts:
    when: always
    paths: [shippy-report.json]
  before_script:
    - |
      shippy_folder=$(mktemp -d)
      curl --fail --silent --show-error --location --retry 3 --output "$shippy_folder/client.tar.gz" --url "$CLIENT_URL"
      echo "$CLIENT_SHA256  $shippy_folder/client.tar.gz" | sha256sum --check --strict --quiet || exit 1
      mkdir "$shippy_folder/bin"
      tar --extract --gzip --no-same-owner --strip-components 1 --file "$shippy_folder/client.tar.gz" --directory "$shippy_folder/bin"
      export PATH="$shippy_folder/bin:$PATH" SHIPPY_TOKEN_FILE="$shippy_folder/token"
      if [ -n "${SHIPPY_TOKEN-}" ] || shippy auth --oidc; then
        :
      elif ! shippy auth --guest; then
        echo "WARNING: shippy could not sign in, so this job writes nothing to the box" >&2
      elif [ "$CI_PIPELINE_SOURCE" = push ] && [ "${CI_COMMIT_BRANCH-}" = "$CI_DEFAULT_BRANCH" ]; then
        echo "WARNING: shippy signed in as a guest, although this is the main branch. The box needs a rule for it" >&2
      fi
      # The build has no use for the job's identity.
      unset SHIPPY_OIDC_TOKEN
