ARG BASE=python:3.13-slim
FROM ${BASE}
COPY backend.py replies.json /app/
USER 65534
ENTRYPOINT ["python3", "/app/backend.py"]
