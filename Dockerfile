# The image that spark-conf/kubernetes*.conf name, for CPUs and GPUs:
#   docker build --tag recjobs:latest .
FROM apache/spark:4.3.0-scala2.13-java25-python3-ubuntu

# The object store's clients: an extra of recjobs for Python, and Maven coordinates for Spark's Hadoop version.
ARG STORAGE_EXTRA=s3
ARG STORAGE_PACKAGES=org.apache.hadoop:hadoop-aws:3.5.0

USER root

# Triton compiles its launchers with gcc, and LightGBM links to libgomp.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev libgomp1 \
    && rm -rf /var/lib/apt/lists/*

COPY scripts/fetch-jars.sh /usr/local/bin/
RUN fetch-jars.sh "io.delta:delta-spark_4.3_2.13:4.5.0,$STORAGE_PACKAGES" /opt/jars

# The base image's Python is 3.10, so uv installs another, outside root's home. pyspark comes from the base image.
COPY . /tmp/source
RUN export UV_NO_CACHE=1 UV_PYTHON_INSTALL_DIR=/opt/python \
    && python3 -m pip install --no-cache-dir uv \
    && uv venv --managed-python --python "$(cat /tmp/source/.python-version)" /opt/recjobs \
    && uv pip install --python /opt/recjobs --compile-bytecode --constraint /tmp/source/requirements/dev.txt \
        "/tmp/source[$STORAGE_EXTRA]" \
    && rm -rf /tmp/source
COPY jobs /opt/recjobs/jobs
COPY spark-conf /opt/recjobs/spark-conf

ENV PYSPARK_PYTHON=/opt/recjobs/bin/python SPARK_DIST_CLASSPATH=/opt/jars/*

# The base image's user. Kubernetes can verify runAsNonRoot only for a numeric id.
USER 185
