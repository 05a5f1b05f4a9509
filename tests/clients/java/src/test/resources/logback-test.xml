<?xml version="1.0" encoding="UTF-8"?>
<!-- The 4.x client logs its connections through SLF4J, which would otherwise print to the console. -->
<configuration>
  <appender name="file" class="ch.qos.logback.core.FileAppender">
    <file>${run.dir}/logs/remoting.log</file>
    <encoder>
      <pattern>%date %level [%thread] %logger %message%n</pattern>
    </encoder>
  </appender>
  <root level="INFO">
    <appender-ref ref="file"/>
  </root>
</configuration>
