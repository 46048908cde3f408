# For every node of a cluster, or for one machine. docs/deploying.md has the commands.
FROM rayproject/ray:2.61.0-py311-gpu

# The dependencies alone, with an empty package: a change of code then keeps this layer of several gigabytes.
# torchvision is for --gpu-decode. Each of its releases works with one release of torch.
COPY --chown=1000:100 pyproject.toml /tmp/dependencies/
RUN cd /tmp/dependencies \
    && mkdir gric_ray && touch gric_ray/__init__.py README.md LICENSE NOTICE \
    && pip install --no-cache-dir torch==2.13.0 torchvision==0.28.0 ".[aws,codecs,heic,serve]" \
    && pip uninstall --yes gric-ray

COPY --chown=1000:100 pyproject.toml README.md LICENSE NOTICE /tmp/gric-ray/
COPY --chown=1000:100 gric_ray /tmp/gric-ray/gric_ray
# The imports fail the build if an upgrade has broken a package that came with the base image.
RUN pip install --no-cache-dir --no-deps /tmp/gric-ray \
    && python -c "import gric_ray.api, ray.data, ray.serve, s3fs, torch, torchvision.io, transformers"

# No ENTRYPOINT: KubeRay and Ray's launcher bring their own commands.
CMD ["gric-ray", "--help"]
