FROM python:3.11-slim-trixie

# pg_dump, for `cotbox-clinic backup`.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends postgresql-client \
    && rm -rf /var/lib/apt/lists/*

COPY . /src
RUN python -m venv /opt/cotbox \
    && /opt/cotbox/bin/pip install --no-cache-dir /src \
    && rm -rf /src

RUN useradd --uid 10001 --home-dir /data --shell /usr/sbin/nologin cotbox \
    && install --directory --owner cotbox --group cotbox --mode 700 /data
USER 10001
WORKDIR /data
VOLUME /data

# On this host `listen` starts only with a list of allowed senders.
ENV PATH=/opt/cotbox/bin:$PATH \
    COTBOX_HOME=/data \
    HF_HOME=/data/models \
    COTBOX_NODE__HOST=0.0.0.0 \
    COTBOX_NODE__STATUS_PORT=11180
EXPOSE 11112

# A worker answers once its model is loaded, and its first start downloads the weights.
HEALTHCHECK --start-period=10m \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 11180, 20); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]

ENTRYPOINT ["cotbox-clinic"]
CMD ["listen"]
