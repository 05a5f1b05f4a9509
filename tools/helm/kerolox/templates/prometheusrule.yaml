{{- with (.Values.prometheusRule).rules }}
{{- $groups := (fromYaml .).groups | required "prometheusRule.rules is not a file of rules: use --set-file prometheusRule.rules=tools/prometheus/alerts.yml" }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "kerolox.name" $ }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- merge (include "kerolox.labels" $ | fromYaml) ($.Values.prometheusRule.labels | default dict) | toYaml | nindent 4 }}
spec:
  groups:
    {{- toYaml $groups | nindent 4 }}
{{- end }}
